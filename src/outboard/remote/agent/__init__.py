"""What runs on the host. It is sent as source over ssh's stdin, at each login.

So it needs nothing installed and no room on the disk. These modules import only the standard
library of Python 3.10, and the modules that `remote/bootstrap.py` sends.
"""
