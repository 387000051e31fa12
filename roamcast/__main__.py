from roamcast.cli import main

main()
