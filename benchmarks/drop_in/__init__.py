"""scikit-learn's own installed tests, run against the estimators of `jaxreg.sklearn`."""
