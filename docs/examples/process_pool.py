"""A pool of processes that share one client of a running deployment, however the pool starts them.

python docs/examples/process_pool.py [fork|spawn|forkserver]
"""

import multiprocessing
import sys

import tprank

COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Norway", "India", "Canada", "Egypt"]


def start_worker(shared):
    global client
    client = shared  # inherited or pickled; either way this process opens its own connection, once


def capital(country):
    return client.generate(f"The capital of {country} is", max_tokens=8).text


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1] if len(sys.argv) > 1 else None)
    with tprank.Client() as client:  # TPRANK_CONNECT, else the only live deployment
        print(client.info()["model"])
        with context.Pool(3, start_worker, [client]) as pool:
            for country, text in zip(COUNTRIES, pool.imap(capital, COUNTRIES), strict=True):
                print(f"{country}: {text!r}")
