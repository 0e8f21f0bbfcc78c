"""The relative error of a result, in the 2-norm."""


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
