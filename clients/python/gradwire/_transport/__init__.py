"""HTTP that sends from the caller's memory and reads into one buffer.

httpx carries only downloads and what goes through a proxy, since it copies each byte several times.
"""
