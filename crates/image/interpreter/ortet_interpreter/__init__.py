"""The server that E2B's code interpreter SDKs talk to, and the Jupyter kernels behind it.

    SDK ─► server ─► contexts ─► kernel ─┬─► python_kernel    IPython, with formats and charts
              ▲                    │     ├─► child_kernels    Bash, and Node.js with javascript.js
              └─────── cell ◄──────┘     └─► IRkernel

Each kernel is a process of its own. All of this runs in the guest, as root.
"""
