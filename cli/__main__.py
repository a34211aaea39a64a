"""Runs the command line as `python -m acurt.cli`."""

from .app import main

main()
