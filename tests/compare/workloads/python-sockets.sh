python3 /suite/cpython.py 4 test_socket
