"""A brute-force reference for the NUMA rules. It takes reports, requests and selections as plain values."""

from collections import Counter
from itertools import permutations

DIVIDED_CLASSES = ("VCPU", "PCPU", "MEMORY_MB")
SMALL_KB = 4
VF = "SRIOV_NET_VF"


class ReferenceHost:
    def __init__(self, report):
        self.report, self.nodes = report, report.get("numa_nodes", [])
        self.selections = {}

    def accepts_request(self, request):
        numa = self._get_numa(request)
        resources = Counter(request["resources"]) + Counter(PCPU=bool(numa and numa.get("isolate_emulator")))
        for name, amount in resources.items():
            inventory = self.report["inventory"].get(name, {"total": 0})
            used = sum(selection["resources"].get(name, 0) for selection in self.selections.values())
            if amount > min(inventory["total"], int(inventory["total"] * self._get_ratio(name)) - used):
                return False
        if len(self._list_free_devices()) < _count_devices(request):
            return False
        if numa is None:
            return self._has_small_pages(resources["MEMORY_MB"])
        node_count = len(_list_parts(request, numa))
        return any(self.find_page_sizes(request, nodes) for nodes in permutations(self.nodes, node_count))

    def find_page_sizes(self, request, nodes):
        """Return the page size on each of `nodes` if the request fits on them in this order, or None."""
        numa = self._get_numa(request)
        parts, sizes = _list_parts(request, numa), []
        is_strict = "page_size" in numa or request["resources"].get("PCPU") or numa.get("isolate_emulator")
        for index, (part, node) in enumerate(zip(parts, nodes, strict=True)):
            shared_count = len(node["shared_cpus"])
            free_vcpus = int(shared_count * self._get_ratio("VCPU")) - self._sum_used(node, "VCPU")
            if part["VCPU"] and part["VCPU"] > min(shared_count, free_vcpus):
                return None
            if part["PCPU"] + (index == 0 and numa.get("isolate_emulator", 0)) > len(
                self.get_free_cpus(node)
            ):
                return None
            if numa.get("thread_policy") == "require" and part["PCPU"] > len(self.get_whole_core_cpus(node)):
                return None
            sizes.append(self._select_page_size(node, part["MEMORY_MB"], numa.get("page_size"), is_strict))
        if None in sizes:
            return None
        small_mb = sum(part["MEMORY_MB"] for part, size in zip(parts, sizes, strict=True) if size == SMALL_KB)
        is_local = numa.get("local_devices") == "preferred" or self.has_local_devices(request, nodes)
        return sizes if is_local and self._has_small_pages(small_mb) else None

    def has_local_devices(self, request, nodes):
        free_vfs = sum(node["resources"].get(VF, 0) - self._sum_used(node, VF) for node in nodes)
        if any(VF in node["resources"] for node in self.nodes) and free_vfs < request["resources"].get(VF, 0):
            return False
        local_ids = {None, *(node["id"] for node in nodes)}
        return sum(device["numa"] in local_ids for device in self._list_free_devices()) >= _count_devices(
            request
        )

    def verify_selection(self, request, selection):
        """Assert that `selection` follows the rules, given the selections before it."""
        numa, uses = self._get_numa(request), selection["numa"]
        if numa is None:
            assert not uses
            return
        nodes = [next(node for node in self.nodes if node["id"] == use["node"]) for use in uses]
        assert len({use["node"] for use in uses}) == len(uses)
        assert [use["page_size_kb"] for use in uses] == self.find_page_sizes(request, nodes)
        for index, (part, node, use) in enumerate(zip(_list_parts(request, numa), nodes, uses, strict=True)):
            expected = part + Counter(PCPU=index == 0 and numa.get("isolate_emulator", 0))
            assert {name: amount for name, amount in use["resources"].items() if name != VF} == expected
            assert use["pinned_cpus"] == sorted(self.get_free_cpus(node) & set(use["pinned_cpus"]))
            assert len(use["pinned_cpus"]) == expected["PCPU"]
            assert use["resources"].get(VF, 0) <= node["resources"].get(VF, 0) - self._sum_used(node, VF)
            if numa.get("thread_policy") == "require":
                assert set(use["pinned_cpus"]) - {use["emulator_cpu"]} <= self.get_whole_core_cpus(node)
        if self.accepts_request(request | {"numa": numa | {"local_devices": "required"}}):
            assert self.has_local_devices(request, nodes)
            node_by_device = {device["id"]: device["numa"] for device in self.report["devices"]}
            assert {node_by_device[use["id"]] for use in selection["devices"]} <= {
                None,
                *(use["node"] for use in uses),
            }
            if any(VF in node["resources"] for node in self.nodes):
                assert sum(use["resources"].get(VF, 0) for use in uses) == request["resources"].get(VF, 0)

    def get_free_cpus(self, node):
        return set(node["dedicated_cpus"]) - {cpu for use in self._list_uses() for cpu in use["pinned_cpus"]}

    def get_whole_core_cpus(self, node):
        free_cpus = self.get_free_cpus(node)
        cores = [set(core) & set(node["dedicated_cpus"]) for core in node["siblings"]]
        return {cpu for core in cores if len(core) > 1 and core <= free_cpus for cpu in core}

    def _get_numa(self, request):
        return request.get("numa", {} if self.nodes and request["resources"].get("PCPU") else None)

    def _get_ratio(self, name):
        return self.report["inventory"].get(name, {}).get("allocation_ratio", 1)

    def _list_uses(self):
        return [use for selection in self.selections.values() for use in selection["numa"]]

    def _list_free_devices(self):
        used_ids = {use["id"] for selection in self.selections.values() for use in selection["devices"]}
        return [device for device in self.report["devices"] if device["id"] not in used_ids]

    def _sum_used(self, node, name, page_size_kb=None):
        uses = [use for use in self._list_uses() if use["node"] == node["id"]]
        return sum(
            use["resources"].get(name, 0) for use in uses if page_size_kb in (None, use["page_size_kb"])
        )

    def _select_page_size(self, node, memory_mb, requested, is_strict):
        totals = {int(size): total for size, total in node["memory_mb"].items()}
        named_sizes = {
            None: {SMALL_KB},
            "small": {SMALL_KB},
            "large": totals.keys() - {SMALL_KB},
            "any": totals,
        }
        for size in sorted(named_sizes.get(requested, {requested}), reverse=True):
            total = totals.get(size, 0)
            limit = total if is_strict else int(total * self._get_ratio("MEMORY_MB"))
            if (
                memory_mb <= min(total, limit - self._sum_used(node, "MEMORY_MB", size))
                and memory_mb * 1024 % size == 0
            ):
                return size
        return None

    def _has_small_pages(self, memory_mb):
        if not memory_mb or all(len(node["memory_mb"]) == 1 for node in self.nodes):
            return True
        used_mb = sum(selection["resources"]["MEMORY_MB"] for selection in self.selections.values())
        used_mb -= sum(
            use["resources"]["MEMORY_MB"] for use in self._list_uses() if use["page_size_kb"] > SMALL_KB
        )
        small_mb = sum(node["memory_mb"][str(SMALL_KB)] for node in self.nodes)
        return used_mb + memory_mb <= int(small_mb * self._get_ratio("MEMORY_MB"))


def _list_parts(request, numa):
    nodes = numa.get("nodes", 1)
    if isinstance(nodes, list):
        return list(map(Counter, nodes))
    return [Counter({name: request["resources"].get(name, 0) // nodes for name in DIVIDED_CLASSES})] * nodes


def _count_devices(request):
    return sum(entry["count"] for entry in request.get("devices", ()))
