"""The traits that the features of a flavor or an image require."""

from collections.abc import Collection, Iterator

from steelyard.openstack.request_spec import RequestSpec, UnsupportedFeatureError, is_true

_ADDRESS_SPACE_TRAITS = {
    "passthrough": "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
    "emulate": "COMPUTE_ADDRESS_SPACE_EMULATED",
}
_IMAGE_TRAIT_PREFIXES = {
    "hw_architecture": "HW_ARCH",
    "hw_cdrom_bus": "COMPUTE_STORAGE_BUS",
    "hw_disk_bus": "COMPUTE_STORAGE_BUS",
    "hw_emulation_architecture": "COMPUTE_ARCH",
    "hw_video_model": "COMPUTE_GRAPHICS_MODEL",
    "hw_vif_model": "COMPUTE_NET_VIF_MODEL",
    "hw_viommu_model": "COMPUTE_VIOMMU",
}
# The nova-compute service version from which a host that has the feature also reports the trait.
_TRAIT_SERVICE_VERSIONS = {
    # Nova 30 reports these too, but shares version 67 with Nova 29, which does not.
    "COMPUTE_SECURITY_TPM_TIS": 68,
    "COMPUTE_SECURITY_TPM_CRB": 68,
    "COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER": 72,
}


def find_unreported_traits(service_version: int) -> set[str]:
    """Return the traits that nova-compute does not report at `service_version`, despite the feature."""
    return {trait for trait, version in _TRAIT_SERVICE_VERSIONS.items() if service_version < version}


def estimate_service_version(host_traits: Collection[str]) -> int:
    """Return the lowest service version that can report all of `host_traits`."""
    return max(version * (trait in host_traits) for trait, version in _TRAIT_SERVICE_VERSIONS.items())


def uses_memory_encryption(spec: RequestSpec) -> bool:
    return is_true(spec.get_feature("hw:mem_encryption"))


def iter_provider_traits(spec: RequestSpec) -> Iterator[str]:
    """Yield the traits required of any one of the providers that serve the instance."""
    image = spec.image_properties
    yield from image.get("traits_required") or ()
    if uses_memory_encryption(spec):
        yield _format_trait("HW_CPU_X86", spec.get_feature("hw:mem_encryption_model") or "amd-sev")
    if version := spec.get_feature("hw:tpm_version"):
        yield _format_trait("COMPUTE_SECURITY_TPM", version)
        yield _format_trait("COMPUTE_SECURITY", spec.get_feature("hw:tpm_model") or "tpm-tis")
    if spec.get_feature("hw:pci_numa_affinity_policy") == "socket":
        yield "COMPUTE_SOCKET_PCI_NUMA_AFFINITY"
    if spec.get_feature("os:secure_boot") == "required":
        yield "COMPUTE_SECURITY_UEFI_SECURE_BOOT"
    if mode := spec.get_feature("hw:maxphysaddr_mode"):
        if mode not in _ADDRESS_SPACE_TRAITS:
            raise UnsupportedFeatureError("this value of hw:maxphysaddr_mode")
        yield _ADDRESS_SPACE_TRAITS[mode]
    if image.get("hw_firmware_stateless") and image.get("hw_firmware_type") == "uefi":
        yield "COMPUTE_SECURITY_STATELESS_FIRMWARE"


def iter_root_traits(spec: RequestSpec) -> Iterator[str]:
    """Yield the traits required of the compute node's root provider."""
    if spec.get_feature("accel:device_profile"):
        yield "COMPUTE_ACCELERATORS"
    if is_true(spec.get_feature("hw:virtio_packed_ring")):
        yield "COMPUTE_NET_VIRTIO_PACKED"
    if is_true(spec.get_feature("hw:ephemeral_encryption")):
        yield "COMPUTE_EPHEMERAL_ENCRYPTION"
        if encryption_format := spec.get_feature("hw:ephemeral_encryption_format"):
            yield _format_trait("COMPUTE_EPHEMERAL_ENCRYPTION", encryption_format)
    if spec.get_feature("hw:sound_model") == "virtio":
        yield "COMPUTE_SOUND_MODEL_VIRTIO"
    if spec.get_feature("hw:tpm_version"):
        yield _format_trait(
            "COMPUTE_SECURITY_TPM_SECRET_SECURITY", spec.get_feature("hw:tpm_secret_security") or "user"
        )


def get_image_type_traits(spec: RequestSpec) -> set[str]:
    if spec.is_bfv or not (spec.image and spec.image.disk_format):
        return set()
    return {_format_trait("COMPUTE_IMAGE_TYPE", spec.image.disk_format)}


def get_image_device_traits(spec: RequestSpec) -> set[str]:
    image = spec.image_properties
    return {
        _format_trait(prefix, image[key]) for key, prefix in _IMAGE_TRAIT_PREFIXES.items() if image.get(key)
    }


def _format_trait(prefix: str, value: str) -> str:
    return f"{prefix}_{value}".upper().replace("-", "_").replace(".", "_")
