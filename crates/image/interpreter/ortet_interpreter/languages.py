"""The languages, and how the kernel of each is started."""

ALIASES = {"js": "javascript", "ts": "typescript"}

# The system's Python does not see what cells install, so no cell can break these kernels.
_CHILD_KERNEL = ["/usr/bin/python3", "-I", "-m", "ortet_interpreter.child_kernels"]

COMMANDS = {
    "python": ["/usr/local/bin/python", "-P", "-m", "ortet_interpreter.python_kernel"],
    "javascript": [*_CHILD_KERNEL, "javascript"],
    "typescript": [*_CHILD_KERNEL, "typescript"],
    "bash": [*_CHILD_KERNEL, "bash"],
    "r": ["/usr/bin/R", "--no-echo", "-e", "IRkernel::main()", "--args"],
}
"""Each takes the path of a Jupyter connection file as its last argument."""

WARM = ["python", "javascript"]
"""The languages whose default contexts are in the template's snapshot, as on E2B."""
