"""Tables and pages made from the directories of runs."""
