"""Every parser that pgweir owns, as a function of arbitrary bytes."""
