"""The verbs `msr chat` and `msr talk`."""
