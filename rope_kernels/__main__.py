from rope_kernels.demo.run import main

if __name__ == "__main__":
    raise SystemExit(main())
