from encoderq_ops.cli import main

main(prog_name="encoderq")
