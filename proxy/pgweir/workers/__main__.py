from pgweir.workers.worker import main

main()
