// Command bench races Headrace against its peers and the machine's limits.
// The script bench/race builds and runs it, with the headrace binary beside it.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"syscall"
)

var (
	rounds   = flag.Int("rounds", 5, "timed rounds; the median counts")
	tmpfsDir = flag.String("tmpfs", "/dev/shm", "a directory on tmpfs with 5 GiB free")
	diskDir  = flag.String("disk", "/var/tmp", "a directory on a real disk with 3 GiB free")
	ucxDir   = flag.String("ucx", "", "where UCX is installed")
	labPath  = flag.String("lab", "", "the rdma-lab script")
	isolated = flag.Bool("isolated", false, "measure one row in this process, and print its figures as JSON")
)

func main() {
	log.SetFlags(0)
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: bench/race [options] [ROW...]\n\nRows:")
		for _, row := range rows {
			fmt.Fprintf(os.Stderr, "  %-12s%s\n", row.name, row.work)
		}
		fmt.Fprintln(os.Stderr, "\nOptions:")
		flag.PrintDefaults()
	}
	flag.Parse()
	chosen, err := choose(flag.Args())
	if err != nil {
		log.Print("race: ", err)
		flag.Usage()
		os.Exit(2)
	}
	if err := run(chosen); err != nil {
		log.Fatal("race: ", err)
	}
}

func choose(names []string) ([]row, error) {
	if *rounds < 1 {
		return nil, errors.New("-rounds must be at least 1")
	}
	if len(names) == 0 {
		return rows, nil
	}
	var chosen []row
	for _, name := range names {
		i := slices.IndexFunc(rows, func(r row) bool { return r.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no row %q", name)
		}
		chosen = append(chosen, rows[i])
	}
	return chosen, nil
}

func run(chosen []row) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if *isolated {
		result, err := measure(ctx, chosen[0])
		if err != nil {
			return err
		}
		return json.NewEncoder(os.Stdout).Encode(result)
	}

	// A row that fails costs the table that row alone.
	var outcomes []outcome
	var failures error
	for _, row := range chosen {
		result, err := isolate(ctx, row)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("row %s: %w", row.name, err))
			continue
		}
		outcomes = append(outcomes, result)
	}
	printTables(os.Stdout, outcomes)
	return errors.Join(failures, printMachine(ctx, os.Stdout))
}

// Every entrant gets Reno, which Headrace chooses for itself within a host. Where
// BBR is the default, its pacing would slow the others on loopback.
const namespaceSetUp = `ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"`

// isolate measures a row in the RDMA lab, or in a network namespace that has
// only loopback: ucx_perftest and ib_read_bw listen on every address.
func isolate(ctx context.Context, r row) (result outcome, err error) {
	self, err := os.Executable()
	if err != nil {
		return result, err
	}
	argv := []string{*labPath}
	if !r.inLab {
		argv = []string{"unshare", "--net"}
		if os.Getuid() != 0 {
			argv = append(argv, "--map-current-user", "--keep-caps")
		}
		argv = append(argv, "sh", "-c", namespaceSetUp, "sh")
	}
	argv = append(argv, self, "-isolated", "-rounds", strconv.Itoa(*rounds), "-ucx", *ucxDir)
	if !r.inLab {
		argv = append(argv, "-tmpfs", *tmpfsDir, "-disk", *diskDir)
	}
	cmd := command(ctx, nil, append(argv, r.name)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return result, err
	}
	err = json.Unmarshal(out, &result)
	return result, err
}
