import behaviour
import properties
import training
from common import main

main(behaviour.JOBS | properties.JOBS | training.JOBS)
