"""What the classes for Harbor and Inspect share. It imports neither of them.

These modules speak to the guest agent directly, since E2B's SDK can run a command only through a
login shell, and gives its output only as text.
"""
