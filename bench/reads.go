package main

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

var (
	ucxShared = []string{"UCX_TLS=sm,self"}
	ucxTCP    = []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=lo"}
	ucxTuned  = slices.Concat(ucxTCP, []string{"UCX_TCP_TX_SEG_SIZE=1M", "UCX_TCP_RX_SEG_SIZE=1M"})
)

// bench is Headrace reading between two processes.
func (s *stage) bench(transport string, block, batch int, more ...string) entrant {
	argv := slices.Concat([]string{
		s.headrace, "bench", "--json", "--transport", transport,
		"--op", "read", "--block", strconv.Itoa(block), "--batch", strconv.Itoa(batch),
	}, more)
	return entrant{name: "Headrace", settings: []setting{{run: func(ctx context.Context) (float64, error) {
		out, err := output(ctx, s.env, argv...)
		if err != nil {
			return 0, err
		}
		var result struct {
			Rate float64 `json:"bytes_per_second"`
		}
		err = json.Unmarshal([]byte(out), &result)
		return result.Rate, err
	}}}}
}

// ucx is ucx_perftest making count reads after a warm-up, with a setting for
// each number of outstanding reads.
func (s *stage) ucx(name string, target float64, env []string, size, count int, outstanding ...int) entrant {
	tool := filepath.Join(*ucxDir, "bin", "ucx_perftest")
	e := entrant{name: name, target: target}
	for _, depth := range outstanding {
		client := []string{
			tool, "-t", "ucp_get", "-f", "-v", "-s", strconv.Itoa(size),
			"-n", strconv.Itoa(count), "-w", strconv.Itoa(max(2, count/4)), "-O", strconv.Itoa(depth),
		}
		e.settings = append(e.settings, setting{fmt.Sprintf("%d outstanding", depth), func(ctx context.Context) (float64, error) {
			out, err := s.pair(ctx, env, []string{tool}, client)
			if err != nil {
				return 0, err
			}
			return parseUCX(out)
		}})
	}
	return e
}

// parseUCX reads the overall bandwidth from ucx_perftest's CSV, whose MB is 2^20 bytes.
func parseUCX(out string) (float64, error) {
	lines := strings.Split(strings.TrimSpace(out), "\n")
	values := strings.Split(lines[len(lines)-1], ",")
	for _, line := range lines {
		if i := slices.Index(strings.Split(line, ","), "overall_bw"); i >= 0 && i < len(values) {
			rate, err := strconv.ParseFloat(strings.TrimSpace(values[i]), 64)
			return rate * mib, err
		}
	}
	return 0, fmt.Errorf("ucx_perftest printed no bandwidth:\n%s", out)
}

// ibRead is ib_read_bw making 1 MiB reads across the lab's first rail.
func (s *stage) ibRead(queuePairs, depth int) setting {
	const reads = 120
	argv := func(device string) []string {
		return []string{
			"ib_read_bw", "-d", device, "-x", "1", "-F", "-s", strconv.Itoa(mib),
			"-n", strconv.Itoa(reads / queuePairs), "-q", strconv.Itoa(queuePairs), "-t", strconv.Itoa(depth),
			"--report_gbits", "--output", "bandwidth",
		}
	}
	return setting{fmt.Sprintf("%d QP × depth %d", queuePairs, depth), func(ctx context.Context) (float64, error) {
		out, err := s.pair(ctx, nil, argv("rxe0"), argv("rxe1"))
		if err != nil {
			return 0, err
		}
		out = strings.TrimSpace(out) // the figure is the last line
		gigabits, err := strconv.ParseFloat(out[strings.LastIndexByte(out, '\n')+1:], 64)
		return gigabits * 1e9 / 8, err
	}}
}
