python3 /suite/cpython.py 3 test_threading test_thread test_threading_local
