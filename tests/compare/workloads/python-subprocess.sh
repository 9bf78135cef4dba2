# The module's other classes repeat these with another selector, or are for Windows.
python3 /suite/cpython.py 3 \
    test_subprocess.{ProcessTestCase,POSIXProcessTestCase,RunFuncTestCase,MiscTests,ContextManagerTests}
