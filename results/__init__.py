"""The tables behind the published figures, and the commands that make and draw them."""
