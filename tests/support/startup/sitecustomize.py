"""On PYTHONPATH, this lets a test reach into a qmigrate process, and into its workers."""

from support.tripwire import install

install()
