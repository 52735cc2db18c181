"""Save the blocks that the flows load, from the environment. Run it again to replace a token."""

import os
import sys
from pathlib import Path

from prefect.blocks.core import Block
from prefect.blocks.system import Secret
from pydantic import SecretStr

from cargo_prefect import AgentSpec, CargoAgent, CargoCredentials, CargoError


def main() -> None:
    cargo = CargoCredentials.from_env()
    blocks: dict[str, Block] = {"cargo": cargo}
    for path in sorted((Path(__file__).parent / "agents").glob("*.yaml")):
        blocks[path.stem] = CargoAgent(credentials=cargo, agent=AgentSpec.from_file(path).name)
    if (journal := os.environ.get("CARGO_PREFECT_JOURNAL", "")).startswith("postgres"):
        blocks["cargo-journal"] = Secret(value=SecretStr(journal))
    for name, block in blocks.items():
        block.save(name, overwrite=True)
        print(f"Saved {block.get_block_type_slug()}/{name}")


if __name__ == "__main__":
    try:
        main()
    except CargoError as error:
        sys.exit(str(error))
