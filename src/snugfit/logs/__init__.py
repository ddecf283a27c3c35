"""From a log, snapshot or memory dump to Incidents."""
