"""Save a fixture for each model that has none."""

import jax

import jaxreg
from jaxreg.io import TableModel
from tests.cases import all_cases
from tests.saved import FOLDER, Record, answers
from tests.support import table


def write(name, model, fitted, query):
    if not (path := FOLDER / f"{name}.jaxreg").exists():
        jaxreg.save(Record(model, fitted, query, answers(fitted, query)), path)
        print(path.name)


with jax.enable_x64(True):
    X, y, w = table()
    for case in all_cases():
        write(case.name, case.model, case.model.fit(X, case.target(y), w), table(seed=1)[0])
    kernel_model = jaxreg.KernelModel()
    quantiles = jaxreg.fit_quantiles(kernel_model, X, y, levels=[0.1, 0.9], non_crossing=True)
    write("quantiles", kernel_model, jaxreg.conformal(quantiles, X, y), table(seed=1)[0])
    ridge = jaxreg.Ridge()
    write("table", ridge, TableModel.fit(ridge, jaxreg.read_table("auto-mpg")), "auto-mpg")
    formula = "log(mpg) ~ weight * C(origin) + bs(acceleration, df=4)"
    write("formula", ridge, jaxreg.fit("auto-mpg", formula=formula), "auto-mpg")
