import typer

from steelyard.cli.options import AmqpUrlOption, run_with_client
from steelyard.cli.output import print_line
lazy from steelyard.client.base import Client

app = typer.Typer()


@app.command("start-afresh")
def reinitialize_fleet(amqp_url: AmqpUrlOption = None) -> None:
    """Reinitialize a fleet whose store was lost, without a backup. It deletes nothing.

    Apply your config first: without it, reserved hosts are open to everyone.

    Examples:
      steelyard config apply config.yaml
      steelyard start-afresh
    """

    async def reinitialize_if_lost(client: Client) -> bool:
        is_lost = bool((await client.get_status()).lost)
        if is_lost:
            await client.start_afresh()
        return is_lost

    if run_with_client(reinitialize_if_lost, None, amqp_url):
        print_line("The fleet is back in service. Hosts return as their agents report.")
    else:
        print_line("The fleet is not lost: nothing was done.")
