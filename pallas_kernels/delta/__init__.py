"""The delta rule, for any gate (`gate`): verify, commit and decode. Start reading at `step`."""
