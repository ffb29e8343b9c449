from spark_cf.cli.app import main

main()
