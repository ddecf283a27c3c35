"""`snugfit run` and `snugfit doctor`.

run.py       starts a job/, after need.py has found it a card
monitor.py   has sampler.py read the job and the machine/ into a history.py
use.py       judges those samples, climb.py warns from them, and death.py explains a failure
doctor/      checks the machine/ with no job
"""
