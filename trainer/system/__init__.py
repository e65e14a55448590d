"""The machine: its files, terminal, devices and other hosts."""
