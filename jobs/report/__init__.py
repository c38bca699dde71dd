"""Tables and pages made from runs and job folders."""
