"""What the commands share. None of these is a command."""
