from fanline.cli.app import main

main()
