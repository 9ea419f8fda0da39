"""The functions and classes that `tensorstore_py` exports."""
