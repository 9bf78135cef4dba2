python3 /suite/cpython.py 4 test_signal test_threadsignals
