"""What a config will ask of the hardware, from the model's shapes alone.

Start at `plan.make_plan`. The estimates and the advice are pure functions of a config, a
`ModelShape` and a `Hardware`. Only the checks, and what makes those three, look at this machine.
"""
