"""A Redis that can lose power: its append-only files then keep only the bytes that it has synced."""

import os
import subprocess

from tests.support.redis import SHIPPED_CONFIG, Redis

# Preloaded into Redis, to log the inode and size of each file that it has synced.
_RECORDER_SOURCE = r"""
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int descriptor) {
    struct stat file;
    fstat(descriptor, &file);
    int result = syscall(SYS_fdatasync, descriptor);
    int log = open("synced.log", O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%lu %ld\n", (unsigned long) file.st_ino, (long) file.st_size);
    close(log);
    return result;
}
"""


class PowerLossRedis(Redis):
    """Runs with the shipped settings, followed by the lines of `config`. Needs a C compiler."""

    def __init__(self, *config: str) -> None:
        super().__init__(SHIPPED_CONFIG, *config)
        library_path = self.directory / "recorder.so"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library_path]
        subprocess.run(command, input=_RECORDER_SOURCE, text=True, check=True)
        self.env["LD_PRELOAD"] = str(library_path)
        self._sync_log_path = self.directory / "synced.log"
        self._sync_log_path.touch()

    def cut_power(self) -> int:
        """Kill Redis, and return the number of unsynced bytes that were dropped. `start` recovers."""
        self.kill()
        synced_sizes = dict(map(int, line.split()) for line in self._sync_log_path.read_text().splitlines())
        dropped_bytes = 0
        for path in self.directory.rglob("*.incr.aof"):
            file_status = path.stat()
            synced_size = min(synced_sizes.get(file_status.st_ino, 0), file_status.st_size)
            os.truncate(path, synced_size)
            dropped_bytes += file_status.st_size - synced_size
        return dropped_bytes
