from dpdoctor.cli import main

main()
