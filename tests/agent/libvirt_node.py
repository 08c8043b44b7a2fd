"""Writes hosts for libvirt's own test driver, which rereads its file on each connection."""

UUID_A, UUID_B = "aaaaaaaa-0000-4000-8000-000000000001", "bbbbbbbb-0000-4000-8000-000000000002"
SHUT_OFF = "<test:runstate>5</test:runstate>"


def build_domain_xml(uuid, extra_xml="", vcpu_xml="<vcpu>2</vcpu>"):
    return f"""
    <domain type='test' xmlns:test='http://libvirt.org/schemas/domain/test/1.0'>
      <name>vm-{uuid}</name><uuid>{uuid}</uuid>
      <memory unit='GiB'>4</memory><currentMemory unit='GiB'>1</currentMemory>
      {vcpu_xml}<os><type>hvm</type></os>{extra_xml}
    </domain>"""


def write_node(path, *domains):
    """Returns the URI to connect to."""
    temporary_path = path.with_suffix(".new")
    temporary_path.write_text(f"<node>{''.join(domains)}</node>")
    temporary_path.replace(path)
    return f"test://{path}"
