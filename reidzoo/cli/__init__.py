"""The command line: argument parsing, help and printing. The work is done by `reidzoo.jobs`."""
