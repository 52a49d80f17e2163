"""What runs on the host, before outboard is there. It is sent as source over ssh's stdin.

So these modules import only the standard library, and the modules that `remote/ssh.py` sends.
"""
