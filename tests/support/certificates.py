"""A temporary certificate authority."""

import subprocess
from pathlib import Path


class Certificates:
    """Creates a CA and a certificate that is valid only for `localhost`, in `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self.ca_certificate = output_directory / "authority.pem"
        self.certificate = output_directory / "server.pem"
        self.key = output_directory / "server.key"
        ca_key = output_directory / "authority.key"
        _issue_certificate(
            *("-subj", "/CN=Steelyard test authority", "-keyout", ca_key, "-out", self.ca_certificate),
            *("-addext", "keyUsage=critical,keyCertSign"),
        )
        _issue_certificate(
            *("-subj", "/CN=localhost", "-keyout", self.key, "-out", self.certificate),
            *("-CA", self.ca_certificate, "-CAkey", ca_key),
            *("-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"),
        )


def _issue_certificate(*arguments: str | Path) -> None:
    key_options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(["openssl", "req", "-x509", *key_options, *arguments], check=True, capture_output=True)
