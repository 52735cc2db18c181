from cargo_prefect.cli import main

main(prog_name="cargo-prefect")
