from device_sdk.cli import main

main(prog_name="device-sdk")
