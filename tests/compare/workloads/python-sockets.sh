python3 /suite/cpython.py 3 test_socket
