import typer


def keygen() -> None:
    """Print a new API key for a client, and its hash for a tenant's api_keys."""
    from kvgate.settings import key_digest
    from kvgate.tenancy import new_key

    key = new_key()
    typer.echo(f"key:  {key}")
    typer.echo(f"hash: sha256:{key_digest(key)}")
