"""Tests of functions and classes, in this process. The folders mirror kit's packages."""
