from launcher.serve.main import main

main()
