"""The `dtrees` command. Its modules import the library only when a command runs."""
