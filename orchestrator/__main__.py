import sys

from orchestrator.errors import InputError
from orchestrator.submitting.shadowing import refuse_shadowed_trainers

# Before anything imports `trainers`.
try:
    refuse_shadowed_trainers()
except InputError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
else:
    from orchestrator.cli import main

    main()
