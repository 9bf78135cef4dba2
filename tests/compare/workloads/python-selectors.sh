python3 /suite/cpython.py 4 test_selectors test_select test_poll test_epoll
