import behaviour
import captured
import properties
import training
from common import main

main(behaviour.JOBS | captured.JOBS | properties.JOBS | training.JOBS)
