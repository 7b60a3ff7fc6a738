"""`python -m ep_moe`, which is how torchrun starts the command line."""

from ep_moe.cli.main import main

if __name__ == "__main__":
    main()
